"""Markdown as a tree of elements, from which a page builds nodes. No HTML is ever made."""

import re
from functools import cache
from typing import TYPE_CHECKING, Any

from deerflow.errors import TooLargeError

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

#: A text, or a list of a tag, its attributes and its children.
Element = str | list[Any]

MAX_CHARACTERS = 50_000
_MAX_DEPTH = 20

_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_EMBEDDED_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,")


def trees_of(texts: list[str]) -> list[list[Element]]:
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise TooLargeError(f"texts: together they may have {MAX_CHARACTERS:,} characters")
    return [_tree_of(text) for text in texts]


def _tree_of(text: str) -> list[Element]:
    tokens = _parser().parse(text)
    if any(token.level >= _MAX_DEPTH - 1 for token in tokens):  # the parser drops deeper blocks
        return [["p", {"class": "verbatim"}, text]]
    return _elements(tokens)


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # a server whose console nobody opens never needs it

    return MarkdownIt("js-default", {"maxNesting": _MAX_DEPTH})


def _elements(tokens: "list[Token]") -> list[Element]:
    open_elements: list[list[Any]] = [[]]
    for token in tokens:
        if token.hidden:  # the paragraph of an item in a tight list
            continue
        if token.nesting > 0:
            open_elements.append(_opening(token))
        elif token.nesting < 0:
            tag, attributes, *children = open_elements.pop()
            is_deep = len(open_elements) > _MAX_DEPTH  # only emphasis can be
            open_elements[-1] += children if is_deep else [[tag, attributes, *children]]
        else:
            open_elements[-1] += _leaf(token)
    return open_elements[0]


def _opening(token: "Token") -> list[Any]:
    match token.tag, token.attrs:
        case "a", {"href": str(url)}:
            return ["a", {"href": url}] if _LINK.match(url) else ["span", {}]
        case "ol", {"start": start}:
            return ["ol", {"start": start}]
        case "th" | "td", {"style": str(style)}:
            return [token.tag, {"class": style.removeprefix("text-align:")}]
    return [token.tag, {}]


def _leaf(token: "Token") -> list[Element]:
    match token.type:
        case "inline":
            return _elements(token.children or [])
        case "fence" | "code_block":
            return [["pre", {}, ["code", {}, token.content.removesuffix("\n")]]]
        case "code_inline":
            return [["code", {}, token.content]]
        case "softbreak" | "hardbreak":
            return [["br", {}]]
        case "hr":
            return [["hr", {}]]
        case "image":
            return [_image(str(token.attrs["src"]), token.content)]
    return [token.content] if token.content else []


def _image(url: str, description: str) -> Element:
    """Loading an image would tell its site whatever a model has put in its URL."""
    if _EMBEDDED_IMAGE.match(url):
        return ["img", {"src": url, "alt": description}]
    label = f"Image: {description or url}"
    return ["a", {"href": url}, label] if _LINK.match(url) else label
