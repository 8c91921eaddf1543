"""Shows the list of built-in models."""

from dl_depth.features.catalog.listing import Catalog
from dl_depth.output.document import Detail, Document, Table, Text


def document_of(catalog: Catalog, _: Detail) -> Document:
    rows = [[model.name, model.input, model.description] for model in catalog.models]
    table = Table(["Name", "Input", "Description"], rows)
    hint = Text("`dldepth models NAME > mine.yaml` gives you one to edit.", "faint")
    return Document("Built-in models", [table, hint], lambda: [model._asdict() for model in catalog.models])
