#!/usr/bin/env bash
# Usage: logs.sh [--dry-run] [--worker=N] [--no-follow]
# Follows the run's log. Ctrl-C does not stop the run.
#   --worker=N     a worker's index, or all (default: 0, the leader, which prints the results)
#   --no-follow    print the whole log and return

# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"

worker=0
print_command='tail -n 100 -F'
for word in "$@"; do
  case $word in
    --worker=*) worker=${word#*=} ;;
    --no-follow) print_command='cat' ;;
    *) parse_common_option "$word" ;;
  esac
done
validate_settings
run_ssh_command "$worker" "$print_command tact/log"
