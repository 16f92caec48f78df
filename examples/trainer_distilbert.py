"""Fine-tune DistilBERT with Hugging Face's Trainer, padding each batch. Usage: trainer_distilbert.py [steps]"""

import sys
import tempfile

from manual_text import labelled_paragraphs
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

import opweave

NAME = "distilbert/distilbert-base-uncased"
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100

tokenizer = AutoTokenizer.from_pretrained(NAME)
data = [{**tokenizer(text, truncation=True, max_length=64), "label": label} for text, label in labelled_paragraphs()]
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
model.compile(backend="opweave")  # The only line that opweave needs.

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=steps, logging_steps=5, save_strategy="no", use_cpu=True)
    collator = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8)  # Fewer shapes, so more steps find a plan.
    Trainer(model, arguments, train_dataset=data, data_collator=collator).train()
print(opweave.report(model))
