"""Find e-mail addresses and public IP addresses in text, and put addresses that belong to nobody in their place.

The text may be JSON, as a conversation in a CSV cell is. So an address may start right after an escape such as \\n, and
never within one.
"""

import ipaddress
import re
from collections import Counter
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.format.arrays import Array, to_numpy

EMAILS = "e-mail addresses"
IP_ADDRESSES = "IP addresses"

# These are set aside for examples, by RFCs 2606, 5737 and 3849.
_EMAIL = "email@example.com"
_IPV4 = "192.0.2.1"
_IPV6 = "2001:db8::1"

# Scripts that are written without spaces are left out, or an address would take the words around it along.
_LETTER = r"A-Za-zÀ-ÖØ-öø-ɏͰ-ϿЀ-ԯḀ-ỿ"
_ESCAPED_LETTER = r"\\u0(?:0[c-fC-F]|[1-4][0-9a-fA-F])[0-9a-fA-F]"
_NAME_CHARACTER = rf"(?:[{_LETTER}0-9_+-]|{_ESCAPED_LETTER})"
_LABEL = rf"(?:[{_LETTER}0-9-]|{_ESCAPED_LETTER})++"
_AT = "(?:@|%40|＠|&#64;)"
_ESCAPE = r"\\(?:[nrtbf]|u[0-9a-fA-F]{4})"

# Each run of a name's characters is taken whole, with or without an @ after it, so the search never goes back.
_NAME_AND_DOMAIN = re.compile(
    rf"{_NAME_CHARACTER}++(?:[.']{_NAME_CHARACTER}++)*+(?:{_AT}(?P<domain>{_LABEL}(?:\.{_LABEL})++))?|{_ESCAPE}|\\\\"
)
_AROUND_AT_SIGN = re.compile(rf"(?<!\S)\S*?{_AT}\S*+")
# The next sentence may follow without a space, as in "to ada@mill.org.Thanks".
_UP_TO_TOP_LEVEL_DOMAIN = re.compile(
    rf".*?\.(?:[a-z]{{2}}|com|org|net|edu|gov)(?=\.[A-Z][a-z]{{3,}}$)|.*\.(?:xn--[\w-]+|[{_LETTER}]{{2,}})"
)
# These are an image such as logo@2x.png, and products of matrices in code.
_NO_DOMAIN = re.compile(r"[\d.]+x\.(?:png|jpe?g|gif|webp|svg|avif)\b|self\.|[\w.]+\.[a-z]{4,}\(")

_AFTER_ESCAPE = r"(?<=\\[nrtbf])|(?<=\\u[0-9a-fA-F]{4})"
_IPV4_LIKE = re.compile(
    rf"(?=[0-9])(?:(?<![A-Za-z0-9])(?<![0-9]\.)|{_AFTER_ESCAPE}|(?<=IP))"
    r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}"
    r"(?=(?:\.[0-9]{2,5})?+(?![A-Za-z0-9]|\.[0-9]))"  # tcpdump writes the port after a further dot.
)
_ENDS_IN_VERSION = re.compile(r"(?:\b[Vv]|V)(?:ersion|ERSION)[ :=\"']{1,4}$")
_BEFORE_VERSION_NUMBER = 12  # characters
# Every public IPv6 address starts with 2 or 3.
_IPV6_LIKE = re.compile(
    rf"(?=[23])(?:(?<![A-Za-z0-9])(?<![0-9a-fA-F]:)|{_AFTER_ESCAPE}|(?<=[Vv]6:))"
    r"[23][0-9a-fA-F]{3}(?:::?[0-9a-fA-F]{1,4}){1,7}(?:::)?(?![A-Za-z0-9])"
)
_MAY_HAVE_IP_ADDRESS = r"[0-9]\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]|[23][0-9a-fA-F]{3}:[0-9a-fA-F:]+:"


def may_have_addresses(texts: pa.Array) -> Array:
    """Return which texts are worth a closer look. Arrow tells that many times as fast as `mask_addresses` would."""
    return to_numpy(pc.match_substring_regex(texts.fill_null(""), f"{_AT}|{_MAY_HAVE_IP_ADDRESS}"))


def mask_addresses(text: str, counts: Counter[str]) -> str:
    """Return the text with each address replaced, and add to the counts of EMAILS and IP_ADDRESSES."""

    def mask_email(found: re.Match[str]) -> str:
        domain = _UP_TO_TOP_LEVEL_DOMAIN.match(found["domain"] or "")
        if not domain or _NO_DOMAIN.match(found.string, found.start("domain")):
            return found[0]
        after = found["domain"][domain.end() :]
        if found[0] != _EMAIL + after:
            counts[EMAILS] += 1
        return _EMAIL + after

    def mask_ip_address(found: re.Match[str]) -> str:
        is_version_6 = ":" in found[0]
        written = found[0] if is_version_6 else ".".join(str(int(number)) for number in found[0].split("."))
        with suppress(ValueError):
            address = ipaddress.ip_address(written)
            if address.is_global and not address.is_multicast and not _is_another_number(found, written):
                counts[IP_ADDRESSES] += 1
                return _IPV6 if is_version_6 else _IPV4
        return found[0]

    if re.search(_AT, text):
        text = _AROUND_AT_SIGN.sub(lambda piece: _NAME_AND_DOMAIN.sub(mask_email, piece[0]), text)
    if re.search(_MAY_HAVE_IP_ADDRESS, text):
        text = _IPV6_LIKE.sub(mask_ip_address, _IPV4_LIKE.sub(mask_ip_address, text))
    return text


def _is_another_number(found: re.Match[str], written: str) -> bool:
    """Return whether what could be an IP address is more likely a slice in code, a round number or a version."""
    if ":" in written:
        return written.count(":") == 2  # as in x[2000::2]
    start = found.start()
    follows_version = _ENDS_IN_VERSION.search(found.string, max(start - _BEFORE_VERSION_NUMBER, 0), start)
    return written.endswith(".0.0") or bool(follows_version)
