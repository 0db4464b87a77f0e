name: quarterly invoices
isolation: none
maxConcurrency: 3
tasks:
  - id: london
    title: Convert data/london.csv
    assignee: bookkeeper
    checks: [ledger]

  - id: berlin
    title: Convert data/berlin.csv
    assignee: bookkeeper
    checks: [ledger]

  - id: boston
    title: Convert data/boston.csv
    assignee: bookkeeper
    checks: [ledger]

  - id: report
    title: Total the invoices by customer, largest first, in report.md
    assignee: analyst
    dependencies: [london, berlin, boston]
    checks: [test -s report.md]
