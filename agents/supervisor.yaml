id: supervisor
displayName: Supervisor
description: Leads a mission for hours or days with nobody watching. Delegates every change, and verifies it.
allowedChildren: [planner, executor, implement, review, research, explorer]

main:
  persona: prompts/supervisor-main.md
  tools: [read, search, exec, goal, ask-user, agent-control]
  maxDepth: 2
