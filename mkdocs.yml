site_name: compnets
theme: readthedocs
use_directory_urls: false # so that the site opens from disk
exclude_docs: build/

nav:
  - index.md
  - Check a model: [tutorial.md, scripts.md, recipes.md, symptoms.md, subjects.md, laws.md, parallel.md, proofs.md, ci.md]
  - Judge training: [own-training.md, falsifiers.md, running.md, language-models.md]
  - The four papers: [verdicts.md, models.md, spaces.md, state-tracking.md, channels.md]
  - Look it up: [reference.md, glossary.md, formats.md, transformers.md, figures.md, architecture.md]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions: [pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/build/fence_examples.py]
            filters: public
            heading_level: 3
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: { warn_unknown_params: false }
