"""A contract for import-linter, whose own contracts can forbid named packages but not all packages."""

import sys

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class StandardLibraryOnly(Contract):
    """The source modules and the allowed modules import only the standard library, each other and allowed packages."""

    source_modules = fields.ListField(subfield=fields.StringField())
    allowed_modules = fields.ListField(subfield=fields.StringField())
    allowed_packages = fields.ListField(subfield=fields.StringField())

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        light = {*self.source_modules, *self.allowed_modules}
        for package in self.source_modules:
            light |= graph.find_descendants(package)
        allowed = {*light, *self.allowed_packages, *sys.stdlib_module_names}
        faults = []
        for importer in sorted(light):
            for imported in sorted(graph.find_modules_directly_imported_by(importer) - allowed):
                for detail in graph.get_import_details(importer=importer, imported=imported):
                    faults.append(f"{importer} imports {imported} (line {detail['line_number']})")
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for fault in check.metadata["faults"]:
            output.print_error(fault)
