id: planner
displayName: Planner
description: Turns a goal into a plan of small steps that can each be checked. Writes plans only.
allowedChildren: [research, explorer, review]

# Neither form has exec: a shell could write outside the scope.
main:
  persona: prompts/planner-main.md
  tools: [read, search, web, write, edit, skill, todo, present, ask-user, goal, agent-control]
  writeScope: plans
  maxDepth: 1

child:
  persona: prompts/planner-child.md
  guidance: Use it to draft the steps, order and risks of work too large for one brief. It changes no code.
  tools: [read, search, web, write, edit, skill, todo, agent-control]
  writeScope: plans
