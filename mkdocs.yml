site_name: shardeck
site_dir: build/site
strict: true
exclude_docs: "*.py"
hooks: [docs/link_files.py]
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Start here: index.md
  - Any dataset:
      - batches.md
      - resume.md
      - evaluation.md
      - samplers.md
      - mixtures.md
      - runs.md
      - tokens.md
      - map.md
      - command.md
  - Tokens:
      - raw-text.md
      - corpora.md
      - sequences.md
      - stages.md
      - recipes.md
      - token-files.md
      - selections.md
      - packing.md
      - loss-masks.md
      - laps.md
      - balance.md
  - Records:
      - records.md
      - open-clip.md
  - Storage:
      - storage.md
      - manifests.md
  - Frameworks:
      - hosts.md
      - megatron.md
      - torchtitan.md
      - accelerate.md
      - transformers.md
      - lightning.md
  - Look up:
      - errors.md
      - api.md
      - orders.md
      - performance.md
      - development.md
