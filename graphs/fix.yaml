# Fix the code until a command passes. If it passes already, no model is called.
#
#   watchbill run fix --input check="pytest -q"

inputs:
  check: null  # The command that must pass.

tasks:
  - id: fix
    title: Make the check pass
    assignee: implement
    when: '! sh -c "$WATCHBILL_INPUT_CHECK"'
    description: |
      This command fails:

      {{ inputs.check }}

      Run it, find the cause of each failure, and fix that cause.
    retries: 5
    checks:
      - sh -c "$WATCHBILL_INPUT_CHECK"
    acceptanceCriteria:
      - No test or check is deleted, skipped or weakened in order to pass.
      - Nothing unrelated is changed.
