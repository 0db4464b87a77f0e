# Sixty packages that call the deprecated logging.warn. Three of them import it by name.
for number in $(seq -w 1 60); do
  mkdir -p "packages/p$number"
  case $number in
    07 | 23 | 41) printf 'from logging import warn\n\nwarn("p%s")\n' "$number" ;;
    *) printf 'import logging\n\nlogging.warn("p%s")\n' "$number" ;;
  esac > "packages/p$number/main.py"
done
