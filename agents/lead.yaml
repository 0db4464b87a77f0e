id: lead
displayName: Lead
description: Takes a request from start to finish, by planning it, delegating the parts and accepting the results.
allowedChildren: [planner, executor, implement, review, research, explorer]

main:
  persona: prompts/lead-main.md
  tools: [read, search, web, exec, write, edit, skill, todo, jobs, present, ask-user, goal, agent-control]
  maxDepth: 2
