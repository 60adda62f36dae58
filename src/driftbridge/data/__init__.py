"""From the files, frames and arrays that users have to numbers, and back again."""
