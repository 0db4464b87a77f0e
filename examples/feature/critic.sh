# Stands in for the reviewer, who works in the tree that it judges.
if grep -q farewell test_greeting.py; then
  watchbill tool verdict '{"action": "accept", "reason": "It is tested."}'
else
  watchbill tool verdict '{"action": "revise", "reason": "No test calls farewell."}'
fi
