# Review the code and fix the findings, until a review finds nothing. After five iterations it asks you.
#
#   watchbill run polish --input scope="The error handling in src/billing" --input check="pytest -q"

inputs:
  scope: null    # What to review.
  check: "true"  # A command that must pass after each fix.

tasks:
  - id: polish
    title: Review until clean
    until: {task: audit, field: clean, equals: true}
    maxIterations: 5
    tasks:
      - id: audit
        title: Review the code
        assignee: review
        description: |
          Review this as it is now:

          {{ inputs.scope }}

          Report only defects that must be fixed. If you are given `previous.audit`, confirm that each of
          its findings is fixed.
        output:
          type: object
          required: [clean, findings]
          additionalProperties: false
          properties:
            clean:
              description: true only if there are no findings.
              type: boolean
            findings:
              description: Each defect, with its file and line.
              type: array
              items: {type: string}
          if: {properties: {clean: {const: true}}}
          then: {properties: {findings: {maxItems: 0}}}
          else: {properties: {findings: {minItems: 1}}}

      - id: fix
        title: Fix the findings
        assignee: implement
        if: {task: audit, field: clean, equals: false}
        reviewer: false  # The next iteration reviews it.
        description: |
          Fix each finding in the output of the task `audit`, which reviewed:

          {{ inputs.scope }}
        checks:
          - sh -c "$WATCHBILL_INPUT_CHECK"
