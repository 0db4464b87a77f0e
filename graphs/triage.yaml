# Classify an issue, then fix the bug, build the feature or answer the question.
#
#   watchbill run triage --input issue="Export fails for an empty invoice" --input check="pytest -q"

inputs:
  issue: null    # The text of the issue.
  check: "true"  # A command that must pass after a change. By default, only the reviewer judges.

tasks:
  - id: triage
    title: Classify the issue
    assignee: explorer
    description: |
      Read the code that this issue concerns, and classify the issue:

      {{ inputs.issue }}
    output:
      type: object
      required: [kind, summary]
      additionalProperties: false
      properties:
        kind:
          description: bug if existing behaviour is wrong, feature if it is absent, otherwise question.
          enum: [bug, feature, question]
        summary:
          description: What is asked, and the files that it concerns.
          type: string

  - id: fix
    title: Fix the bug
    assignee: implement
    if: {task: triage, field: kind, equals: bug}
    description: |
      Reproduce this bug with a test, then fix its cause:

      {{ inputs.issue }}
    checks:
      - sh -c "$WATCHBILL_INPUT_CHECK"
    acceptanceCriteria:
      - A test covers the bug, and would fail without the fix.
      - Nothing unrelated is changed.

  - id: feature
    title: Plan and build the feature
    if: {task: triage, field: kind, equals: feature}
    graph: feature
    with:
      feature: "{{ inputs.issue }}"
      check: "{{ inputs.check }}"

  - id: answer
    title: Answer the question
    assignee: explorer
    if: {task: triage, field: kind, equals: question}
    description: |
      Answer this question from the code, and cite files and lines:

      {{ inputs.issue }}

  - id: result
    title: Collect the result of the branch that ran
    dependencies: [fix, feature, answer]
    join: any
    run: find -L "$WATCHBILL_OUTPUTS" -type f -exec cat {} +
    idempotent: true
