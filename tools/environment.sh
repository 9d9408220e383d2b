# shellcheck shell=bash
# Creates the toolchain under .dev/ when it is missing or out of date, and puts it on PATH: env/ from
# environment.yml with micromamba, mamba or conda; without those, venv/ from tools/requirements.txt.

die() {
  printf './dev: %s\n' "$*" >&2
  exit 2
}

find_conda() {
  local tool
  for tool in micromamba "${MAMBA_EXE:-}" mamba conda "${CONDA_EXE:-}"; do
    type -P "$tool" && return
  done
  return 1
}

# Each install_* takes "create" or "install", the latter for a prefix that already works.
install_conda() {
  local tool packages
  tool=$(find_conda) || die "$prefix needs micromamba, mamba or conda; or set RANKWISE_TOOLCHAIN=venv"
  mapfile -t packages < <(tr -d '\r' <"$packages_file" | sed -n '/^dependencies:/,$s/^ *- //p')
  "$tool" "$1" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "${packages[@]}"
}

install_venv() {
  type -P "${RANKWISE_CXX:-c++}" >/dev/null || die "no C++ compiler: sudo apt-get install g++"
  python3 -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    die "no Python 3.10 or later with venv: sudo apt-get install python3-dev python3-venv"
  [[ $1 == install ]] || python3 -m venv "$prefix"
  "$prefix/bin/python" -m pip install --quiet --requirement "$packages_file"
}

# $prefix/installed is written last, so an interrupted set-up starts again. It names the prefix, which
# cannot be moved, and every package list applied so far, so that checkouts of different ages can
# share one .dev without undoing each other.
provide_packages() {
  local stamp=$prefix/installed version
  version=$(cksum <"$packages_file")
  works() { grep -qsxF "$prefix" "$stamp"; }
  current() { works && grep -qxF "$version" "$stamp"; }
  current && return
  (
    flock 9
    current && exit
    echo "Installing ${packages_file#"$root"/} into $prefix; this takes a few minutes."
    if works; then
      "install_$toolchain" install
    else
      rm -rf "$prefix"
      "install_$toolchain" create
      echo "$prefix" >"$stamp"
    fi
    echo "$version" >>"$stamp"
  ) 9>"$state/setup.lock" >&2
}

# The C++ libraries alone, a few megabytes, to copy to a machine that has no network.
fetch_libraries() {
  local tool packages folder=${root:?}/.dev/libraries
  tool=$(find_conda) || die "fetching the libraries needs micromamba, mamba or conda"
  mapfile -t packages < <(grep -oE '(cli11|libhwy|nlohmann_json|tomlplusplus|xxhash)=[0-9.]+' \
    "$root/environment.yml")
  rm -rf "$folder"
  "$tool" create --yes --quiet --no-deps --prefix "$folder" --override-channels \
    --channel conda-forge "${packages[@]}"
  echo "Copy the checkout with $folder to the other machine, and run ./dev gpu there."
}

make_state_folder() {
  mkdir -p "${root:?}/.dev"
  state=$(cd "$root/.dev" && pwd -P)
}

# Installs nothing: the caller's Python and compiler, and the libraries that were fetched, if any.
enter_own_environment() {
  make_state_folder
  python=$(type -P python3) || die "no python3 on PATH: activate the environment that has your torch"
  export CXX=${RANKWISE_CXX:-c++}
  export CMAKE_PREFIX_PATH=$state/libraries${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
}

enter_environment() {
  make_state_folder
  toolchain=${RANKWISE_TOOLCHAIN:-}
  if [[ -z $toolchain ]]; then
    toolchain=conda
    if [[ ! -f $state/env/installed ]]; then
      [[ ! -f $state/venv/installed ]] && find_conda >/dev/null || toolchain=venv
    fi
  fi
  case $toolchain in
    conda) prefix=$state/env packages_file=$root/environment.yml CXX=${RANKWISE_CXX:-clang++} ;;
    venv) prefix=$state/venv packages_file=$root/tools/requirements.txt CXX=${RANKWISE_CXX:-c++} ;;
    *) die "RANKWISE_TOOLCHAIN is '$toolchain': set it to conda or venv" ;;
  esac
  provide_packages
  python=$prefix/bin/python
  export PATH=$prefix/bin:$PATH CMAKE_PREFIX_PATH=$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  export CXX PYTHONNOUSERSITE=1 # a torch in ~/.local would hide ours
  export CCACHE_DIR=$state/ccache CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}
