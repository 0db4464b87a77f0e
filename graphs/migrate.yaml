# Migrate many packages, each in up to three steps. Each step lands by itself, and `retry` reruns only those
# that failed.
#
#   watchbill run migrate --input change="Replace requests with httpx" \
#     --input check='pytest -q "$WATCHBILL_ITEM"' \
#     --input then="Update the README" --input finish='ruff format "$WATCHBILL_ITEM"'

inputs:
  change: null            # What to do in each package.
  check: null             # A command that must pass after each step. It finds the package in $WATCHBILL_ITEM.
  then: ""                # What to do next in each package, in a separate session.
  finish: ""              # A command to run last for each package, such as a formatter.
  list: ls -d packages/*/ # A command that prints the packages, one to a line.

maxConcurrency: 4

tasks:
  - id: list
    run: sh -c "$WATCHBILL_INPUT_LIST"
    idempotent: true

  - id: migrate
    title: Migrate {{ item }}
    forEach: {task: list}
    tasks:
      - id: change
        title: Migrate {{ item }}
        assignee: implement
        description: |
          Make this change in {{ item }}:

          {{ inputs.change }}

          Others are making the same change in the other packages, so keep to yours. With
          WATCHBILL_ITEM set to {{ item }}, this command must pass:

          {{ inputs.check }}
        checks:
          - sh -c "$WATCHBILL_INPUT_CHECK"

      - id: then
        title: Follow up in {{ item }}
        assignee: implement
        dependencies: [change]
        when: test -n "$WATCHBILL_INPUT_THEN"
        changes: optional
        description: |
          This change has been made in {{ item }}:

          {{ inputs.change }}

          Now do this, in that package only:

          {{ inputs.then }}

          With WATCHBILL_ITEM set to {{ item }}, this command must still pass:

          {{ inputs.check }}
        checks:
          - sh -c "$WATCHBILL_INPUT_CHECK"

      - id: finish
        title: Finish {{ item }}
        dependencies: [then]
        when: test -n "$WATCHBILL_INPUT_FINISH"
        run: sh -c "$WATCHBILL_INPUT_FINISH"
        checks:
          - sh -c "$WATCHBILL_INPUT_CHECK"

      - id: result  # The final task supplies the package's output.
        dependencies: [change, finish]
        run: cat "$WATCHBILL_OUTPUTS/change"
        idempotent: true
