"""sentence-transformers: MiniLM learns to match the two halves of a paragraph."""

from common import finish, paragraphs, scaled
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

texts = [text[:300] for text, _ in paragraphs()]
halves = {"anchor": [text[: len(text) // 2] for text in texts], "positive": [text[len(text) // 2 :] for text in texts]}
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
arguments = SentenceTransformerTrainingArguments(
    "out", max_steps=scaled(50), per_device_train_batch_size=16, save_strategy="no", use_cpu=True
)
loss = MultipleNegativesRankingLoss(model)
result = SentenceTransformerTrainer(model, arguments, train_dataset=Dataset.from_dict(halves), loss=loss).train()
model.save_pretrained("saved", create_model_card=False)
finish(result.training_loss)
