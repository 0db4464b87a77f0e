# Stands in for an agent: applies the rules beside this script to one package.
set -e
file=packages/$WATCHBILL_ITEM/main.py
sed -f "$(dirname "$0")/rules.sed" "$file" > "$file.new"
mv "$file.new" "$file"
echo "Applied the rules to $file."
