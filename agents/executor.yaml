id: executor
displayName: Executor
description: Carries out an agreed plan step by step, and verifies each step.
allowedChildren: [research, explorer, implement, review]

child:
  persona: prompts/executor-child.md
  guidance: Use it when the steps are settled and need running in order. Do not give it open design questions.
  tools: [read, search, web, exec, write, edit, skill, todo, jobs, agent-control]
