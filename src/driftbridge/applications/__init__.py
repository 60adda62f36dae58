"""Questions that are control problems in disguise: rare events, sampling and option prices."""
