# Plan a feature, wait for your approval, build it, and have it reviewed.
#
#   watchbill run feature --input feature="Export invoices as CSV" --input check="pytest -q"

inputs:
  feature: null  # What to build.
  check: "true"  # A command that must pass. By default, only the reviewer judges.

tasks:
  - id: plan
    title: Plan the feature
    assignee: planner
    changes: optional  # The plan is its last message, and you are its reviewer.
    checks: []
    reviewer: false
    description: |
      Plan this feature:

      {{ inputs.feature }}

      Keep the plan small enough for one engineer to build and test in one sitting. A person
      approves it from your last message, so put the whole plan there, with its open questions.

  - id: build
    title: Build the feature
    assignee: implement
    dependencies: [plan]
    approval: true
    description: |
      Build this feature, with its tests:

      {{ inputs.feature }}

      A person has approved the plan that the task `plan` gave. Follow it, and say where you had
      to depart from it.
    checks:
      - sh -c "$WATCHBILL_INPUT_CHECK"
    acceptanceCriteria:
      - "The feature works as asked: {{ inputs.feature }}"
      - Tests cover the new behaviour, and would fail without it.
      - Nothing unrelated is changed.
