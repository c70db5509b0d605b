site_name: robotstack
site_description: Record, train, benchmark and deploy visuomotor policies on ALOHA and in MuJoCo
site_dir: build/site
use_directory_urls: false # so that the site also opens straight from the disk
strict: true
theme:
  name: material
  font: false # no page asks another server for anything
  features: [navigation.sections, content.code.copy]
hooks: [scripts/write_reference.py]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - On the robot: [rig.md, safety.md, deploying.md, serving.md, lerobot.md]
  - Data: [data.md, exchange.md]
  - Learning: [training.md, curves.md, gpu.md, flow.md, encoders.md, importing_act.md, hardening.md, corrections.md, drqv2.md, rot.md]
  - Benchmarks: [tasks.md, protocols.md, evaluation.md, studies.md, probes.md]
  - Your own parts: [extending.md, architecture.md]
  - Look-up: [glossary.md, commands.md, reference.md, formats.md, results.md]
