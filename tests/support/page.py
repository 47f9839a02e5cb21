"""Read a report as a browser would parse it."""

import base64
import json
from html.parser import HTMLParser
from xml.etree import ElementTree


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.copyable, self.tables, self.figures = [], "", [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append((tag, attributes))
        if "data-copy" in attributes:
            self.copyable.append(json.loads(attributes["data-copy"]))
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(attributes["src"].partition(",")[2]))
            self.figures.append([element.text for element in svg.iterfind(".//{*}text")])

    def handle_data(self, data):
        if self.cdata_elem is None:
            self.text += data
        elif self.tags[-1][1].get("type") == "application/json":
            self.tables.append(json.loads(data))

    @property
    def commands(self):
        return [text for text in self.copyable if text.startswith("icl-select ")]

    @property
    def prompts(self):
        return [text for text in self.copyable if text not in self.commands]

    @property
    def marked(self):
        return [text for text, _, _, is_marked in self.tables[0]["examples"] if is_marked]
