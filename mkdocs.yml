site_name: kinrec
site_description: Top-K recommendations from an event log, as a Python library, a command and a server
site_dir: build/site
use_directory_urls: false # The pages also open from the file system, without search.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: /tools/
hooks: [docs/tools/hooks.py]
watch: [README.md, CHANGELOG.md]

theme:
  name: material
  font: false # System fonts: the site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: teal }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal }
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - tutorial.md
  - Guides:
      - guides/home-page.md
      - guides/product-page.md
      - guides/cart.md
      - guides/buy-again.md
      - guides/feed.md
      - guides/people-to-follow.md
      - evaluation.md
      - extending.md
  - Data:
      - tables.md
      - databases.md
      - events.md
      - attributes.md
      - data.md
  - Recommending:
      - queries.md
      - rules.md
      - cold-start.md
      - models.md
      - auto.md
  - Production:
      - serving.md
      - deployment.md
      - console.md
      - upkeep.md
      - scale.md
      - limits.md
  - Papers:
      - daso.md
      - cal.md
      - baselines.md
      - reproduction.md
      - research.md
  - benchmarks.md
  - Reference:
      - Index: reference.md
      - reference/commands.md
      - reference/python.md
      - reference/http.md
      - reference/model-settings.md
      - reference/server-settings.md
      - model-file.md
  - Project:
      - architecture.md
      - contributing.md
      - changelog.md
