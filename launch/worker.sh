#!/usr/bin/env bash
# Runs on each worker, in ~/tact. gcloud retries a command whose connection drops, so every subcommand is idempotent.
set -euo pipefail

MAX_CRASHES=5
MAX_RETRIES=20 # Consecutive. About 40 minutes with the default delay, far longer than a lease takes to expire.
HEALTHY_SECONDS=600 # An attempt that lasts this long resets the retry count.
STOP_TIMEOUT_SECONDS=120
PEER_FAILURE='JAX distributed service detected fatal errors'

log_message() { printf '[%s %s] %s\n' "$HOSTNAME" "$(date -u +%FT%TZ)" "$*"; }
exit_with_error() { log_message "error: $2" >&2; exit "$1"; }

# The run holds the lock. Unlike a process id, a lock does not survive a reboot.
is_running() { ! flock --shared --nonblock lock true; }

# $1 is the required space in GB.
select_weight_cache() {
  local directory free_kib cached_kib
  for directory in "$PWD" /dev/shm; do
    free_kib=$(df -Pk "$directory" | awk 'NR == 2 { print $4 }')
    cached_kib=$(du -sk "$directory/tact-weights" 2>/dev/null | cut -f1) || true
    if (((free_kib + ${cached_kib:-0}) * 1024 >= 10#$1 * 10 ** 9)); then
      echo "$directory/tact-weights" >hf_home
      log_message "The weight cache is $directory/tact-weights."
      # systemd empties a user's /dev/shm at logout, unless the user lingers.
      [[ $directory != /dev/shm ]] || sudo -n loginctl enable-linger "$(id -un)"
      return
    fi
  done
  exit_with_error 1 "Neither the disk nor /dev/shm has $1 GB free for the weights. Lower TPU_CACHE_GB if possible."
}

install_package() {
  ! is_running || exit_with_error 2 "A run is in progress. Stop it with stop.sh before installing."
  rm -f installed
  mkdir -p src
  # Remove only the previously uploaded files: src may also hold a run's results.
  [[ ! -f sent ]] || (cd src && xargs -d '\n' rm -f <../sent)
  tar -xzvf code.tgz -C src --quoting-style=literal --warning=no-unknown-keyword >sent
  # The image's Python is too old for JAX; uv installs a newer one.
  PATH=$PATH:$HOME/.local/bin
  command -v uv >/dev/null || python3 -m pip install --quiet --user uv
  [[ -x venv/bin/python ]] || uv venv --python 3.14 venv
  uv pip install --quiet --no-cache --python venv/bin/python --reinstall-package tact-jax './src[tpu,sotopia]'
  select_weight_cache "$1"
}

check_tpu() {
  # Without a TPU, JAX falls back to the CPU. If a host of the pod is missing, it blocks.
  timeout 600 venv/bin/python -c '
import sys, jax
print(jax.device_count(), "x", jax.devices()[0].device_kind)
sys.exit(jax.default_backend() != "tpu")' ||
    exit_with_error 1 "JAX sees no TPU. Check that TPU_RUNTIME matches TPU_TYPE."
  touch installed
}

unpack_inputs() {
  local file
  tar -tzf inputs.tgz --quoting-style=literal --warning=no-unknown-keyword >inputs
  touch sent_inputs
  while IFS= read -r file; do
    [[ ! -f src/$file ]] || grep -Fxq -- "$file" sent sent_inputs ||
      exit_with_error 2 "Sending ${file#./} would overwrite a run's output on this worker. Rename your local copy."
  done <inputs
  sort -u -o sent_inputs sent_inputs inputs
  tar -xzf inputs.tgz -C src --warning=no-unknown-keyword
}

# $1 is the restart delay in seconds. The other arguments are passed to tact.
start_run() {
  [[ -f installed ]] || exit_with_error 1 "Nothing is installed. Run install.sh first."
  exec 9>lock
  if is_running || ! flock --wait 2 9; then
    printf '%s\0' "${@:2}" | cmp -s - arguments ||
      exit_with_error 2 "Another command is running. Stop it with stop.sh first."
    log_message "Already running."
    return
  fi
  unpack_inputs
  rm -f exited
  printf '%s\0' "${@:2}" >arguments
  setsid --wait bash worker.sh detach "$@" >>log 2>&1 </dev/null
  log_message "Started."
}

start_supervisor() {
  local secret
  while IFS= read -rd '' secret; do export "${secret?}"; done <secrets
  HF_HOME=$(cat hf_home)
  export HF_HOME TACT_DISTRIBUTED=1 PYTHONUNBUFFERED=1
  echo $$ >group
  supervise_run "$@" &
}

supervise_run() {
  local delay_seconds=$1 crash_count=0 retry_count=0 start_seconds status log_offset
  shift
  trap 'exit' TERM # bash runs this only after tact has saved and exited.
  while true; do
    log_message "Starting tact."
    start_seconds=$SECONDS
    status=0
    log_offset=$(wc -c <log)
    (cd src && exec ../venv/bin/tact "$@") || status=$?
    log_message "tact exited with status $status."
    # JAX aborts this host when another one exits. That host's status decides whether the run ends.
    if ((status == 134)) && grep -qF "$PEER_FAILURE" <(tail -c "+$log_offset" log); then status=75; fi
    ((SECONDS - start_seconds < HEALTHY_SECONDS)) || retry_count=0
    case $status in
      0 | 1 | 2) break ;;
      75) ((++retry_count <= MAX_RETRIES)) || break ;;
      *) ((++crash_count <= MAX_CRASHES)) || break ;;
    esac
    sleep $((10#$delay_seconds * (retry_count < 2 ? 1 : retry_count < 4 ? retry_count : 4)))
  done
  echo "$status" >exited
  log_message "The run has ended."
}

stop_run() {
  is_running || return 0
  echo 143 >exited # Lets keep_alive.sh distinguish a stop from a reboot.
  kill -TERM -- "-$(cat group)" || true
  flock --wait "$STOP_TIMEOUT_SECONDS" lock true || kill -KILL -- "-$(cat group)"
  log_message "Stopped."
}

print_status() {
  if [[ ! -f installed ]]; then
    echo "run: not_installed"
  elif is_running; then
    echo "run: running"
  elif [[ -f exited ]]; then
    echo "run: exited $(cat exited)"
  else
    echo "run: idle"
  fi
}

cd "$HOME/tact"
case $1 in
  install) install_package "$2" ;;
  check) check_tpu ;;
  start) start_run "${@:2}" ;;
  detach) start_supervisor "${@:2}" ;;
  stop) stop_run ;;
  status) print_status ;;
  *) exit_with_error 2 "Unknown subcommand $1." ;;
esac
