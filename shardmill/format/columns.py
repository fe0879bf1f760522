"""The names of the columns that shardmill makes, in stored rows and in batches."""

INPUT_IDS = "input_ids"
LOSS_MASK = "loss_mask"
DOC_LENGTHS = "doc_lengths"
ATTENTION_MASK = "attention_mask"
LABELS = "labels"
POSITION_IDS = "position_ids"
SAMPLE_MASK = "sample_mask"
TOKEN_TYPE_IDS = "token_type_ids"

# A preference record has two sequences. Their columns have these prefixes, as in chosen_input_ids.
CHOSEN = "chosen_"
REJECTED = "rejected_"

LOSS_MASKS = (LOSS_MASK, "assistant_masks", "completion_mask")
"""A token is trained on only if it is true in each of these columns that its dataset has."""

LABEL_COLUMNS = (LABELS, CHOSEN + LABELS, REJECTED + LABELS)

LENGTHS = "_lengths"
"""In a batch, this suffix names the lengths that a column's lists had before they were padded."""

RESERVED = (INPUT_IDS, LOSS_MASK, DOC_LENGTHS, ATTENTION_MASK, POSITION_IDS, SAMPLE_MASK)
"""A tokenized dataset can't keep a source's column under one of these names."""
