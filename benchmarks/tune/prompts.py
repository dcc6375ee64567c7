"""Model-written prompts for training a head. The held-out ones come from none of the others' forms or topics."""

import random

TOPICS = """the water cycle, photosynthesis, the Roman Empire, machine learning, climate change, the human heart,
jazz, black holes, inflation, democracy, vaccines, the internet, coral reefs, sleep, electric cars, the French
Revolution, DNA, solar power, meditation, recycling, ancient Egypt, football, gardening, coffee, the Moon,
earthquakes, databases, yoga, public speaking, remote work, the stock market, friendship, Shakespeare, photography,
rainforests, prime numbers, cats, social media, nutrition, the printing press, gravity, time management, dinosaurs,
cloud computing, painting, Japan, running, the immune system, poetry, probability, small businesses, oceans, robots,
the Cold War, learning a language, cybersecurity, cooking pasta, architecture, evolution, job interviews, deserts,
video games, electricity, philosophy, saving money, birds, railways, chemistry, teamwork, Paris, stress, farming,
cinema, algebra, space travel, marketing, parenting, rivers, the Renaissance, libraries, camping, antibiotics, web
design, human rights, weather, horses, taxes, memory, the piano, cities, plastic pollution, leadership, mountains,
statistics, Greek myths, smartphones, education, volunteering, the brain, world trade, swimming, journalism, forests,
customer service, atoms, winter, medicine, dogs"""
FORMS = """Explain {} in simple terms.|What should a beginner know about {}?|Give me five facts about {}.
Write a paragraph about {}.|Why do people care about {}?|Tell me about the history of {}.|Write a short poem about {}.
Write a story for children that involves {}.|What are the advantages and disadvantages of {}?|Can you describe {}?
Summarize the main ideas of {}.|Write an email to a colleague about {}.|What are common mistakes about {}?
How would you teach {} to a class?|Write a blog post about {}.|I am curious about {}. Where do I start?
What is the future of {}?|List some questions for a quiz on {}.|Give me some advice on {}.|Compare {} and {}.
How are {} and {} related?|Write a dialogue between two friends who discuss {}.|Outline a presentation on {}.
Write the introduction of a report on {}.|What is the impact of {} on daily life?|Write a tale about {} and {}.
I have an exam on {} tomorrow. What do I need to remember?|Write a letter to a friend about {}.
Suggest a weekend project that has to do with {}.|Describe a day in the life of someone who works on {}."""
TASKS = """reverses a string, sorts a list, finds the largest number in a list, computes a factorial, counts words in a
file, checks for a palindrome, merges two dictionaries, does a binary search, flattens a nested list, adds two matrices,
tests whether a number is prime, returns the Fibonacci numbers, removes duplicates, parses a date, reads a CSV file"""
CODE_FORMS = """Write a Python function that {}.|Show me JavaScript code that {}.
How do I write a program that {}? Explain each step.|Write a Python class with a method that {}, and a test."""
CODE_SHARE = 0.1

HELD_OUT = [
    "My bicycle chain keeps slipping. What could be wrong?",
    "Why do onions make you cry?",
    "Plan three days in Lisbon for a family on a budget.",
    "Make up a legend about a lighthouse keeper who never slept.",
    "Our landlord has not fixed the heating. Draft a polite complaint.",
    "In Python, how can I convert Celsius to Fahrenheit for a whole list?",
    "Who was Marie Curie, and what did she discover?",
    "Persuade me to take up knitting.",
    "How does a refrigerator keep food cold?",
    "I need a recipe for lentil soup.",
    "What happens during a criminal trial?",
    "Compose a toast for my sister's wedding.",
    "A shop sells pens at 3 dollars each. How much do 14 cost, and how do you work it out?",
    "Is it better to rent or to buy a home?",
    "Review an imaginary restaurant that serves only breakfast.",
    "Where did the Vikings sail, and why?",
]


def training(count: int) -> list[str]:
    """Distinct ones. A longer list begins with the shorter."""
    draw, prompts = random.Random(0), dict[str, None]()
    while len(prompts) < count:
        forms, subjects = (CODE_FORMS, TASKS) if draw.random() < CODE_SHARE else (FORMS, TOPICS)
        form = draw.choice(forms.replace("\n", "|").split("|"))
        prompts[form.format(*draw.sample(" ".join(subjects.split()).split(", "), 2))] = None
    return list(prompts)
