name: farewell
tasks:
  - id: plan
    title: Plan a farewell(name) function for greeting.py
    assignee: planner
    changes: optional  # The plan is its answer, and you are its reviewer.
    reviewer: false

  - id: build
    title: Build the approved plan
    dependencies: [plan]
    approval: true
    checks: [tests]
    acceptanceCriteria: [A test covers the new function]
