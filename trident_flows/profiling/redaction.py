"""Takes credentials out of source before it is hashed, stored or embedded.

A secret is known by the name that it is given or by its own shape. In doubt it goes: a needless
redaction costs a little accuracy, and a missed one costs a credential.
"""

import ast
import re
from collections.abc import Iterator
from itertools import pairwise

MASK = "REDACTED"

_SECRET_WORD = re.compile(
    r"pass(word|wd|phrase|code)s?$|^(pass|pwd?|pin|auth|authorization|bearer|cookie|salt|sas|sig"
    r"|signature|creds?|webhook)$|(secret|credential)s?$|token$|(api|access|private|secret)keys?$"
)
# `key` alone is mostly a column or a sort order.
_KINDS_OF_KEY = re.compile(
    r"api|access|secret|private|account|app|client|consumer|encryption|fernet|licen[cs]e|master"
    r"|service|session|shared|signing|ssh|storage|subscription"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOGIN = re.compile(r"log_?in|authenticate|auth$|credentials?$|password$", re.IGNORECASE)

_QUOTED = r""""[^"\n]*"|'[^'\n]*'"""
# name=value, "name": value, <name>value, --name value and LONG_NAME value.
_NAMED = re.compile(
    r"""(?<![\w-])(?:([\w-]{2,60})["']?[ \t]*[=:][ \t]*|(?<=<)([\w-]{2,60})>"""
    r"|(--[\w-]{2,60}|[A-Za-z]{1,30}_\w{1,60})[ \t]+)"
)
_VALUE = re.compile(
    rf"""(?:(?:new )?[\w.]{{1,60}}\()?(?:{_QUOTED})|(?:(?:Bearer|Basic|Token) )?[^\s"';&<]+"""
)
_AFTER_PREFIX = re.compile(
    r"(://[^\s:/@]{0,200}:)[^\s]{1,500}(?=@)"
    r"|(\A:)[^\s@/]{1,500}(?=@)"  # What follows the user in a URL made of parts.
    r"|(\b(?:Bearer|Basic) )[\w.~+/=-]{8,}"
    r"|(hooks\.slack\.com/|/api/webhooks/)[\w/-]+"
    rf"|(\b(?i:password|identified by) )(?:{_QUOTED})"
    r"""|(\s(?:-u|--user) ["']?[^\s:,]{1,200}[:,])[^\s"']+"""
    r"|(\b(?:mysql\w*|sshpass|login)\b[^\n]{0,200}? -p ?|\bredis-cli\b[^\n]{0,200}? -a )\S+"
    r"|((?:\bsqlplus |:thin:)[\w$#]{1,200}/)[^\s@]+"
    r"|(\becho )[^\n|]{1,500}(?=\|[^\n]{0,200}--password-stdin)"
)
_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|(?<![\w-])(?:gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|[sr]k[-_]|hf_(?=[A-Za-z0-9]{20})"
    r"|pn[ub]_|AIza|pypi-)[\w-]{16,}"
    r"|(?<![\w-])eyJ[\w-]{8,}\.[\w-]+\.[\w-]*"
)
_LONG_RUN = re.compile(r"[A-Za-z0-9+/_=-]{20,}")
_CHANGE_OF_KIND = re.compile(r"(?=[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z])")


def is_secret_name(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    if words[-1:] == ["key"] and len(words) > 1:
        return name.isupper() or bool(_KINDS_OF_KEY.fullmatch(words[-2]))
    return any(map(_SECRET_WORD.search, words)) or any(
        second == "key" and _KINDS_OF_KEY.fullmatch(first) for first, second in pairwise(words)
    )


def redact_text(text: str) -> str:
    """For any language, and for the inside of Python's strings."""
    text = _SHAPES.sub(MASK, text)
    text = _AFTER_PREFIX.sub(lambda match: match[match.lastindex or 0] + MASK, text)
    parts, position = [], 0
    for named in _NAMED.finditer(text):
        is_secret = named.start() >= position and is_secret_name(named[named.lastindex or 0])
        if is_secret and (value := _VALUE.match(text, named.end())):
            parts += [text[position : named.end()], MASK]
            position = value.end()
    text = "".join(parts) + text[position:]
    return _LONG_RUN.sub(lambda match: MASK if _looks_random(match[0]) else match[0], text)


def _looks_random(run: str) -> bool:
    """Words and paths seldom change between letters, capitals and digits; keys do all the time."""
    return len(_CHANGE_OF_KIND.findall(run)) >= max(5, len(run) // 6)


def redact_tree(root: ast.AST, may_be_settings: bool = False) -> None:
    """Change Python's syntax in place.

    Lines of shell or YAML, such as `PASSWORD=word`, can pass for Python. There a word is a value.
    """
    for node in ast.walk(root):
        if may_be_settings and isinstance(node, ast.Assign | ast.AnnAssign):
            _mask_setting(node)
        if isinstance(node, ast.List | ast.Tuple):
            _mask_flags([part for part in node.elts if isinstance(part, ast.Constant)])
        for name, value in _named_values(node):
            if is_secret_name(name):
                _mask(value, numbers_too=bool(re.search("(?i)pass(w|c)|pin$|secret", name)))
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = redact_text(node.value)
        elif isinstance(node, ast.Constant) and isinstance(node.value, bytes):
            node.value = redact_text(node.value.decode("latin-1")).encode("latin-1")


def _mask_setting(node: ast.Assign | ast.AnnAssign) -> None:
    if is_secret_name(_name(node.targets[0] if isinstance(node, ast.Assign) else node.target)):
        if isinstance(node, ast.AnnAssign) and node.value is None:
            node.annotation = ast.Constant(MASK)
        else:
            node.value = ast.Constant(MASK)


def _mask_flags(words: list[ast.Constant]) -> None:
    """In a command given as a list, as `redact_text` does in one given as a line."""
    if any(re.fullmatch(r"mysql\w*|sshpass|login", str(word.value)) for word in words):
        for previous, word in pairwise(words):
            if previous.value == "-p" or re.match("-p.", str(word.value)):
                word.value = MASK


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each place in `node` where a value is given a name."""
    pairs: list[tuple[ast.AST | None, ast.AST | None]] = []
    match node:
        case ast.Assign(targets, value):
            pairs = [(target, value) for target in targets]
            pairs += [(part, value) for t in targets for part in getattr(t, "elts", ())]
        case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr():
            pairs = [(node.target, node.value)]
        case ast.keyword():
            pairs = [(node, node.value)]
        case ast.Dict(keys, values):
            pairs = list(zip(keys, values, strict=True))
        case ast.Compare(left, _, [right]) if not isinstance(left, ast.Constant):
            pairs = [(left, right)]
        case ast.arguments():
            positional = [*node.posonlyargs, *node.args]
            pairs = [*zip(reversed(positional), reversed(node.defaults), strict=False)]
            pairs += zip(node.kwonlyargs, node.kw_defaults, strict=True)
        case ast.Call(function, arguments) if _LOGIN.search(_name(function)):
            yield from (("secret", argument) for argument in arguments)
        case ast.Call(args=parts) | ast.Tuple(parts) | ast.List(parts):
            # getenv("TOKEN", "fallback") and ["--password", "value"]
            pairs = [
                (first, second)
                for first, second in pairwise(parts)
                if isinstance(first, ast.Constant)
            ]
    yield from ((_name(name), value) for name, value in pairs if name and value)


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.Subscript):
        return _name(node.slice)
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) and len(node.value) < 80 else ""
    return getattr(node, "id", "") or getattr(node, "attr", "") or getattr(node, "arg", "") or ""


def _mask(value: ast.AST, numbers_too: bool) -> None:
    for node in ast.walk(value):
        if isinstance(node, ast.Constant):
            is_number = type(node.value) is int
            if isinstance(node.value, str | bytes) or (numbers_too and is_number):
                node.value = MASK
