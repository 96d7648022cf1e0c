site_name: pyhybrid
theme: readthedocs
use_directory_urls: false
strict: true
exclude_docs: "*.py*"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Switching: [switching.md, pygho.md]
  - Tensors: [construction.md, interop.md, operators.md, entries.md, metadata.md, semantics.md]
  - Networks: [training.md, messages.md, cookbook.md, layers.md, data.md, vectors.md, examples.md]
  - Running: [kernels.md, gpu.md, pytorch.md, benchmarks.md]
  - reference.md
  - design.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/doctests.py]
            inherited_members: true
            filters: ["!^_"]
            show_source: false
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            members_order: source
            heading_level: 3
markdown_extensions:
  - toc: {permalink: false}
  - pymdownx.superfences
  - pymdownx.highlight: {use_pygments: false}
