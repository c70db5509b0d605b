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
  - Start: [index.md, choosing.md]
  - On a robot: [rig.md, safety.md, deploying.md, serving.md]
  - Learning: [data.md, checking.md, training.md, sentences.md, reinforcement.md, encoders.md]
  - Testing: [evaluation.md, monitor.md, hardening.md, studies.md]
  - Your own parts: [own-task.md, task-files.md, teleoperation.md, generation.md, camera-matching.md, extending.md, architecture.md]
  - Look-up: [reference.md, results.md]
