- id: deadlockguard
  name: deadlockguard check
  description: Finds CrewAI crews and Flows that can never finish, from their config files.
  entry: deadlockguard check --skip-unknown
  language: python
  files: (^|/)((config/(\w+_)?(tasks|agents)|flow)\.ya?ml|crew\.jsonc?)$
  require_serial: true

- id: deadlockguard-project
  name: deadlockguard check (project)
  description: Also imports graphs and Flows, so it runs in the project's own environment.
  entry: deadlockguard check
  language: system
  files: \.(py|ya?ml|jsonc?)$
  pass_filenames: false
