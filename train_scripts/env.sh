# Sourced by the other scripts: puts the project's environment first on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${LAPO_VENV:-$root/.venv}
[ -e "$venv/.installed" ] || bash "$root/train_scripts/install.sh"
export PATH="$venv/bin:$PATH"
