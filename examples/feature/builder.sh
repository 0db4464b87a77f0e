# Stands in for the planner and the implementer. It leaves out the test until the reviewer asks for it.
prompt=$(cat)
if [ "$WATCHBILL_AGENT" = planner ]; then
  echo 'Add farewell(name) to greeting.py, beside greet, and test it in test_greeting.py.'
elif echo "$prompt" | grep -q 'No test calls farewell'; then
  printf '\n    def test_farewell(self):\n        assert greeting.farewell("Ada") == "Goodbye, Ada."\n' >> test_greeting.py
  echo 'Added the test.'
else
  printf '\n\ndef farewell(name):\n    return f"Goodbye, {name}."\n' >> greeting.py
  echo 'Added farewell.'
fi
