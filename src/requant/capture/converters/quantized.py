def weight_only(builder, tensor):
    return None
