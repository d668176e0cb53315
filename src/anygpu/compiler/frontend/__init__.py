"""StableHLO and CHLO to Graph. `importer.import_program` is the entry; `rules/` says what each operation means."""
