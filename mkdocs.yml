site_name: resdag
strict: true
exclude_docs: examples/
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
validation:
  omitted_files: warn
  anchors: warn
extra_css: [wide.css]
hooks: [.ci/merge_sources.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/merged]
          options:
            show_source: false
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            separate_signature: true
            members_order: source
            filters: ["!^_"]
            heading_level: 3
nav:
  - Overview: index.md
  - Forecasting: [first-forecast.md, your-data.md, tables.md, panels.md, noisy-data.md, classification.md]
  - Building models: [composing.md, timing.md, gaps.md, generators.md, catalogue.md, pytorch.md, control.md, saving.md, plugins.md]
  - Judging them: [lyapunov.md, metrics.md, capacity.md, plots.md]
  - Scale: [tuning.md, fields.md, scale.md, live.md, gpu.md, export.md]
  - Reference: [benchmarks.md, accuracy.md, reservoirpy.md, api.md, architecture.md]
