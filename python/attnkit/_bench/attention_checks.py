from .case import Case


def dense(device_type: str) -> list[Case]:
    return []


sparse = dense
