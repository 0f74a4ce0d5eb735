"""FastDeploy's interface, which takes and returns dicts. Only `MultiModalProcessor`'s methods lead here."""
