site_name: Feint
strict: true
exclude_docs: signatures.py
theme:
  name: mkdocs
  highlightjs: false  # it would be fetched from elsewhere
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/signatures.py]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options: {warnings: false}
nav:
  - index.md
  - getting-started.md
  - install.md
  - results.md
  - Inputs: [models.md, data.md]
  - Jobs: [threats.md, stress.md, changes.md, proofs.md, trees.md, multilabel.md, segmentation.md, tasks.md, attacks.md, patches.md, stealth.md, language.md, poisoning.md, defences.md, training.md, runs.md, review.md]
  - Reference: [options.md, api.md, method.md, theory.md, figures.md, limits.md]
  - Developing: [architecture.md, contributing.md]
