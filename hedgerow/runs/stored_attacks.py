from .provenance import attack_as_run as attack_as_run
