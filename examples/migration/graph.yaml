name: migration
maxConcurrency: 8
tasks:
  - id: list
    run: ls packages

  - id: migrate
    title: Replace logging.warn with logging.warning in packages/{{ item }}
    forEach: {task: list}
    retries: 1
    checks:
      - '! grep -rnw warn "packages/$WATCHBILL_ITEM"'
