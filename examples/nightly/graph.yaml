name: nightly
isolation: none  # The schedule's condition reads this directory, so the work must change it.
tasks:
  - id: changelog
    title: Move each note in news/ into CHANGELOG.md, and delete its file
    checks: ['! ls news/*']
