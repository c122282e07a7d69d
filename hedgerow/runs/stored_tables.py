from hedgerow.experiment.migrations import as_first_read as as_first_read
