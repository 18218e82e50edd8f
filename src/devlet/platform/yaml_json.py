"""Encodes JSON for a reader that parses it as YAML, as runtimes do with CDI files and the API server with an apply.

Both use go-yaml, which follows YAML 1.1. It refuses a whole document that has U+007F, a C1 control, U+FFFE or U+FFFF
(readerc.go), and inside a string it takes U+0085, U+2028 and U+2029 for line breaks. JSON allows all of those
unescaped. Escaping everything outside ASCII is no cure, because go-yaml refuses JSON's surrogate pairs (scannerc.go).
"""

import re

import msgspec

_MISREAD = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def encode(value: object) -> bytes:
    """JSON that means the same as YAML. Raises `UnicodeEncodeError` for a lone surrogate."""
    return _MISREAD.sub(lambda found: f"\\u{ord(found[0]):04x}", msgspec.json.encode(value).decode()).encode()
