site_name: driftbridge
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
nav:
  - Start: index.md
  - Guides:
      - flows.md
      - courses.md
      - control.md
      - bridges.md
      - scale.md
  - Look up:
      - fitting.md
      - data.md
      - parts.md
      - mathematics.md
      - reference.md
      - limits.md
      - format.md
      - benchmarks.md
      - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options:
              warnings: false
