"""Text generation and speech recognition with `Generator`, beside llama.cpp, CTranslate2 and faster-whisper."""
