"""Parses a report into an element tree."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self._tree = TreeBuilder()
        self.feed(path.read_bytes().decode().strip().replace("\r", "\n"))
        self.root = self._tree.close()
        self.text = " ".join(get_text(self.root.find("body")).split())

    def handle_starttag(self, tag, attrs):
        self._tree.start(tag, dict(attrs))
        if tag in ("meta", "wbr"):
            self._tree.end(tag)

    def handle_endtag(self, tag):
        assert self._tree.end(tag).tag == tag

    def handle_data(self, data):
        self._tree.data(data)

    def get_rows(self, heading):
        """Maps each row's label to its numeric cells, in the section whose heading contains `heading`."""
        section = next(section for section in self.root.iter("section") if heading in section.find("h2").text)
        rows = ([*map(get_text, row)] for row in section.findall(".//tbody/tr"))
        return {label: cells for label, _bars, *cells in rows}

    def count_curve_points(self):
        """Maps each chart's caption to its number of points."""
        return {
            figure.find("figcaption").text: len(figure.find(".//polyline").get("points").split())
            for figure in self.root.iter("figure")
        }


def get_text(element):
    return "".join(element.itertext())
