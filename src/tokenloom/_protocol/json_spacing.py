"""How constrained JSON is spaced, in a `json_schema` request and inside any other grammar."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

# One optional space after a separator and no other: given free whitespace, small models never stop.
JSON_SPACING: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}
