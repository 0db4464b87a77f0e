"""Identifies the environment variables that shells, loaders and interpreters evaluate or load code from."""

import re

_CODE_VARIABLE_NAMES = re.compile(
    r"""
    # Shells and the dynamic loader
    BASH_\w+ | BASHOPTS | SHELLOPTS | ENV | PS[0-4] | PROMPT_COMMAND | IFS | ZDOTDIR | FPATH | SHELL
    | PATH | HOME | XDG_CONFIG_(HOME|DIRS) | LD_\w+ | DYLD_\w+ | GCONV_PATH | OPENSSL_(CONF|ENGINES|MODULES)
    # Interpreters
    | NODE_(OPTIONS|PATH) | BUN_OPTIONS | PERL5?(OPT|LIB|DB) | RUBY(OPT|LIB) | GEM_(HOME|PATH)
    | PYTHON(PATH|HOME|STARTUP|USERBASE|WARNINGS|BREAKPOINT) | PYTEST_(ADDOPTS|PLUGINS)
    | (_JAVA|JAVA_TOOL|JDK_JAVA)_OPTIONS | (JAVA|MAVEN|GRADLE)_OPTS | JAVA_HOME | CLASSPATH
    | LUA_(INIT|C?PATH)\w* | PHPRC | PHP_INI_SCAN_DIR | R_PROFILE(_USER)? | DOTNET_STARTUP_HOOKS
    # Build tools
    | (GNU)?MAKEFLAGS | MAKEFILES | CC | CXX | (C|CXX|CPP|LD|GO|RUST)FLAGS | RUSTC(_\w*WRAPPER)?
    | CARGO_\w+_(RUNNER|LINKER|WRAPPER|RUSTFLAGS) | BUNDLE_GEMFILE
    | (?i:NPM_CONFIG_(SCRIPT_SHELL|NODE_OPTIONS|USERCONFIG|GLOBALCONFIG|GIT))
    # Commands that other programs start
    | GIT_(SSH|SSH_COMMAND|PROXY_COMMAND|EXTERNAL_DIFF|EXEC_PATH|TEMPLATE_DIR|CONFIG\w*)
    | (\w+_)?(ASKPASS|EDITOR|PAGER) | VISUAL | MANPAGER | LESS(OPEN|CLOSE) | TAR_OPTIONS | RSYNC_RSH
    """,
    re.VERBOSE,
)


def is_code_variable(name: str) -> bool:
    """Return whether a program may execute the value of the variable `name`, or load code from it."""
    return name.startswith("BASH_FUNC_") or _CODE_VARIABLE_NAMES.fullmatch(name) is not None
