name: release
isolation: none
inputs: {version: null}
tasks:
  - id: notes
    title: Answer with the release notes for {{ inputs.version }}, from the git log

  - id: build
    run: |
      mkdir -p dist && cp "$WATCHBILL_OUTPUTS/notes" dist/NOTES.md &&
      git archive --add-file dist/NOTES.md -o "dist/app-$WATCHBILL_INPUT_VERSION.tar" HEAD
    dependencies: [notes]
    idempotent: true

  # Not idempotent: if its outcome were ever unknown, it would wait for an operator and not run again.
  - id: publish
    run: sh publish.sh "dist/app-$WATCHBILL_INPUT_VERSION.tar"
    dependencies: [build]

  - id: tag
    run: git tag "v$WATCHBILL_INPUT_VERSION"
    dependencies: [publish]
