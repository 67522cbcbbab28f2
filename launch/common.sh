# shellcheck shell=bash
# Settings and functions shared by the scripts that run locally. Must run on bash 3.2, which macOS ships.
set -euo pipefail
set +x # xtrace would print the secrets.

LAUNCH_DIRECTORY=$(cd "$(dirname "${BASH_SOURCE[0]}")" >/dev/null && pwd)
CHECKOUT=$(dirname "$LAUNCH_DIRECTORY")
WORKER_SCRIPT=tact/worker.sh
MAX_FAILURES=5
MAX_OUTAGE_SECONDS=1800
STATUS_TRANSIENT=75
# Matches a timeout, a failed connection, or HTTP status 429 or 5xx in the output of gcloud, ssh, pip and uv.
TRANSIENT_ERROR='UNAVAILABLE|DEADLINE_EXCEEDED|[Tt]imed out|network timeout|Connection ?(Error|refused|reset|closed)'
TRANSIENT_ERROR+='|error sending request|[Ss]erver [Ee]rror|Too Many Requests|Temporary failure|HTTP ?[Ee]rror (429|5)'
TRANSIENT_ERROR+='|Service Unavailable|currently unavailable|Network is unreachable'
: "${TPU_SPOT:=1}" "${TPU_CACHE_GB:=70}" "${TPU_POLL_SECONDS:=60}" "${TPU_RESTART_SECONDS:=30}"

dry_run=''
secret_names=''
has_query_succeeded=''
failure_count=0
outage_start_seconds=''
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT

log_message() { printf '%s\n' "$*" >&2; }
exit_with_error() { log_message "error: $*"; exit 2; }

# shellcheck source=launch/arguments.sh
source "$LAUNCH_DIRECTORY/arguments.sh"

# The help text starts with the calling script's header comment.
print_usage() {
  sed -n '2,/^$/s/^# \{0,1\}//p' "$0"
  cat <<'HELP'
  --dry-run      print the gcloud commands without running them

Environment variables (docs/launch.md lists the optional ones):
  TPU_PROJECT, TPU_ZONE, TPU_NAME   identify the TPU
  TPU_TYPE                          required to create it: v5litepod-8, v5p-8, v6e-8, v6e-16, ...
HELP
}

parse_common_option() {
  case $1 in
    -h | --help) print_usage; exit ;;
    --dry-run) dry_run=1 ;;
    *) exit_with_error "Unknown option $1. See $0 --help." ;;
  esac
}

# Parses `[OPTION...] -- ARGUMENT...` and stores the arguments in tact_args.
# The variable option_parser may name a function to call in place of parse_common_option.
parse_run_options() {
  while [[ $# -gt 0 && $1 != -- ]]; do
    case $1 in
      --secret=*) add_secret "${1#*=}" ;;
      -*) "${option_parser:-parse_common_option}" "$1" ;;
      *) break ;;
    esac
    shift
  done
  [[ $# -gt 1 && $1 == -- ]] ||
    exit_with_error "Pass the arguments of tact after --, as in: $0 -- train --gin_file=paper.gin"
  shift
  tact_args=("$@")
  parse_tact_arguments
}

# The first message omits $1, which may be a token passed by mistake.
add_secret() {
  [[ $1 =~ ^[[:upper:]_][[:upper:][:digit:]_]*$ ]] ||
    exit_with_error "--secret takes a variable's name, as in --secret=HF_TOKEN."
  [[ -n ${!1:-} ]] || exit_with_error "--secret names $1, which is not set. Export it first."
  secret_names="$secret_names $1"
}

# $1 is the variable's name, and $2 an example value for the error message.
require_variable() { [[ -n ${!1:-} ]] || exit_with_error "$1 is not set. Set it as in: export $1=$2"; }

validate_settings() {
  local name
  require_variable TPU_PROJECT my-project
  require_variable TPU_ZONE us-east5-b
  require_variable TPU_NAME tact
  for name in TPU_CACHE_GB TPU_POLL_SECONDS TPU_RESTART_SECONDS; do
    [[ ${!name} =~ ^[0-9]+$ ]] || exit_with_error "$name is ${!name}. Set it to a non-negative integer."
  done
  [[ $TPU_SPOT == [01] ]] || exit_with_error "TPU_SPOT is $TPU_SPOT. Set it to 1 for spot or 0 for on demand."
  [[ -n $dry_run ]] || command -v gcloud >/dev/null ||
    exit_with_error "gcloud is not on PATH. Install the Google Cloud CLI."
}

resolve_runtime_version() {
  require_variable TPU_TYPE v6e-8
  case $TPU_TYPE in
    v5litepod-*) : "${TPU_RUNTIME:=v2-alpha-tpuv5-lite}" ;;
    v5p-*) : "${TPU_RUNTIME:=v2-alpha-tpuv5}" ;;
    v6e-*) : "${TPU_RUNTIME:=v2-alpha-tpuv6e}" ;;
  esac
  [[ -n ${TPU_RUNTIME:-} ]] || exit_with_error "No runtime version is known for TPU_TYPE=$TPU_TYPE. Set TPU_RUNTIME."
}

# Prints the arguments with shell quoting. In bash 3.2, printf %q does not escape a leading ~.
quote_words() {
  local word line='' escaped_apostrophe="'\"'\"'" safe_pattern='^[[:alnum:]_./:=@,+-]+$'
  for word in "$@"; do
    if [[ ! $word =~ $safe_pattern ]]; then
      word=${word//\'/$escaped_apostrophe}
      word="'$word'"
    fi
    line="$line $word"
  done
  printf '%s\n' "${line# }"
}

# Runs `gcloud compute tpus ARGUMENT...`, and copies its stderr to the file last_stderr.
run_gcloud() {
  set -- gcloud compute tpus "$@" "--project=$TPU_PROJECT" "--zone=$TPU_ZONE" --quiet
  if [[ -n $dry_run ]]; then quote_words "$@"; return; fi
  { "$@" </dev/null 2>&1 >&3 3>&- | tee "$temp_directory/last_stderr" >&2; } 3>&1
}

is_last_error_transient() { grep -Eqs "$TRANSIENT_ERROR" "$temp_directory/last_stderr"; }

# Exits with status $1, or with STATUS_TRANSIENT if the last gcloud call had a transient error.
exit_after_failure() {
  if is_last_error_transient; then exit "$STATUS_TRANSIENT"; else exit "$1"; fi
}

# $1 is a worker's index or `all`, and $2 a shell command.
run_ssh_command() { run_gcloud tpu-vm ssh "$TPU_NAME" "--worker=$1" "--command=$2"; }
run_worker_script() { run_ssh_command all "bash $WORKER_SCRIPT $(quote_words "$@")"; }
copy_to_workers() { run_gcloud tpu-vm scp "$@" "$TPU_NAME:tact/" --worker=all; }

# The queued resource and its TPU are both named TPU_NAME.
create_tpu() {
  local flags
  read -ra flags <<<"--scopes=https://www.googleapis.com/auth/cloud-platform ${TPU_CREATE_FLAGS:-}"
  [[ $TPU_SPOT == 0 ]] || flags+=(--spot)
  run_gcloud queued-resources create "$TPU_NAME" "--node-id=$TPU_NAME" "--accelerator-type=$TPU_TYPE" \
    "--runtime-version=$TPU_RUNTIME" "${flags[@]}"
}

# NOT_FOUND counts as success: an earlier call may have deleted the TPU and lost the response.
delete_tpu() {
  run_gcloud queued-resources delete "$TPU_NAME" --force || grep -q NOT_FOUND "$temp_directory/last_stderr"
}

# Prints the queued resource's state, the TPU's state once it exists, or MISSING. Fails if the query fails.
get_tpu_state() {
  local state error_file=$temp_directory/error
  if ! state=$(run_gcloud queued-resources describe "$TPU_NAME" '--format=value(state.state)' 2>"$error_file"); then
    grep -q NOT_FOUND "$error_file" || { cat "$error_file" >&2; return 1; }
    echo MISSING
  elif [[ $state == ACTIVE ]]; then
    run_gcloud tpu-vm describe "$TPU_NAME" '--format=value(state)'
  else
    echo "$state"
  fi
}

reset_failures() { failure_count=0 outage_start_seconds=''; }

# Logs $1, and exits after MAX_FAILURES failures. Transient errors are not counted for MAX_OUTAGE_SECONDS.
record_failure() {
  if is_last_error_transient && ((SECONDS - ${outage_start_seconds:=$SECONDS} < MAX_OUTAGE_SECONDS)); then
    log_message "$1: a service is unavailable. Retrying."
    return
  fi
  failure_count=$((failure_count + 1))
  log_message "$1 ($failure_count of $MAX_FAILURES)."
  if [[ $failure_count -ge $MAX_FAILURES ]]; then
    log_message "error: Aborting after $MAX_FAILURES consecutive failures."
    exit_after_failure 1
  fi
}

# Returns when the TPU is READY. Deletes it only if gcloud reports a terminal state.
provision_tpu() {
  local state previous_state=''
  if [[ -n $dry_run ]]; then create_tpu; return; fi
  while true; do
    if state=$(get_tpu_state); then has_query_succeeded=1; else state=QUERY_FAILED; fi
    [[ $state != READY ]] || return 0
    [[ $state == "$previous_state" ]] || log_message "$TPU_NAME: $state"
    previous_state=$state
    case $state in
      MISSING) create_tpu || record_failure "Could not create $TPU_NAME" ;;
      # The preemption probably caused the failures counted so far.
      PREEMPTED | TERMINATED | SUSPENDED)
        if delete_tpu; then reset_failures; else record_failure "Could not delete $TPU_NAME"; fi
        ;;
      FAILED)
        record_failure "The request for $TPU_NAME failed"
        delete_tpu || true
        ;;
      # After one successful query the settings are known to be valid, so retry without a limit.
      QUERY_FAILED) [[ -n $has_query_succeeded ]] || record_failure "Could not query $TPU_NAME" ;;
    esac
    sleep "$TPU_POLL_SECONDS"
  done
}

print_cost_reminder() {
  [[ -n $dry_run ]] ||
    log_message "$TPU_NAME is billed for as long as it exists. Delete it with $LAUNCH_DIRECTORY/delete.sh."
}

list_tracked_files() { git ls-files -z --cached || exit_with_error "$PWD is not a git checkout."; }

# Writes code.tgz and worker.sh to temp_directory.
pack_checkout() (
  cd "$CHECKOUT"
  list_tracked_files >"$temp_directory/files"
  cp "$LAUNCH_DIRECTORY/worker.sh" "$temp_directory"
  # Skip deleted files, and submodules, which tar would add recursively.
  while IFS= read -rd '' file; do
    if [[ -f $file || -L $file ]]; then printf './%s\0' "$file"; fi
  done <"$temp_directory/files" | COPYFILE_DISABLE=1 tar -czf "$temp_directory/code.tgz" --null -T -
)

# `check` is a separate ssh call because all hosts of a pod must initialize their TPUs at the same time.
install_checkout() {
  run_ssh_command all 'mkdir -p tact && chmod 700 tact' &&
    copy_to_workers "$temp_directory/code.tgz" "$temp_directory/worker.sh" &&
    run_worker_script install "$TPU_CACHE_GB" &&
    run_worker_script check
}

# Secrets are sent in a file with mode 600, because gcloud cannot forward stdin to every worker.
start_run() {
  local name status=0
  (
    umask 077
    {
      print_compilation_cache_variable
      for name in $secret_names; do
        [[ -n $dry_run ]] || printf '%s=%s\0' "$name" "${!name}"
      done
    } >"$temp_directory/secrets"
  )
  if ! copy_to_workers "$temp_directory/secrets" "$temp_directory/inputs.tgz"; then
    status=1
    log_message "Could not copy to the workers. Has install.sh run?"
  fi
  rm -f "$temp_directory/secrets"
  [[ $status == 0 ]] && run_worker_script start "$TPU_RESTART_SECONDS" "${tact_args[@]}"
}

stop_run() { run_ssh_command all "test ! -f $WORKER_SCRIPT || bash $WORKER_SCRIPT stop"; }
