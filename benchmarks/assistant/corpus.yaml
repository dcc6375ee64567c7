# Model-written and model-labelled. A PDF has a page for each part.
files:
  kettle.pdf:
    - The K2 kettle holds 1.7 litres. Fill it between the two marks, close the lid until it clicks, and set it on its base. Never fill it while it stands on the base.
    - Limescale slows the K2 kettle down. Every six weeks, boil one part white vinegar with two parts water, leave it for an hour, and rinse three times.
    - If the K2 kettle boils dry, a thermal switch cuts the power. Let it cool for fifteen minutes, after which the switch resets by itself.
    - The K2 kettle is covered by a warranty of three years from the day of purchase. Damage from limescale and from drops is not covered.
    - The keep-warm button holds the water at 80 degrees for half an hour. A blue ring shows that it is on. Lifting the kettle switches it off.
  toaster.pdf:
    - The T4 toaster has four slots, each 32 millimetres wide. The left and right pairs have dials of their own, with seven settings for browning.
    - Empty the crumb tray of the T4 toaster weekly. It slides out at the back. Unplug the toaster first, and never put it in water.
    - If bread jams in the T4 toaster, the elements turn off after five seconds. Unplug it and lift the slice with wooden tongs. Do not use a knife.
    - The T4 toaster is covered by a warranty of eighteen months from the day of purchase. The crumb tray is not covered.
    - The snowflake button adds ninety seconds at low heat, for bread straight from the freezer. The bagel button heats only the inner elements.
  heater.pdf:
    - The H9 heater draws 2000 watts on its high setting and 900 on its low one. Plug it straight into a wall socket, and not into an extension lead.
    - Keep the H9 heater at least one metre from curtains and furniture. It is not sealed against water, so it must not be used in a bathroom.
    - The code E3 on the display of the H9 heater means that it has tipped over. Stand it upright and hold the power button for four seconds.
    - The code E5 on the display of the H9 heater means that the air inlet is blocked by dust. Vacuum the grille at the rear.
    - The H9 heater is covered by a warranty of five years, if it is registered within sixty days. Otherwise the warranty is two years.
  boiler-scan.pdf:
    - Inspection record for the workshop boiler. The pressure gauge read 1.4 bar when cold, which is within the permitted range. The flue was clear.
    - The relief valve of the boiler was found dripping and has been replaced. The old valve had a cracked rubber seal.
    - The next inspection of the boiler is due in October. Book it through the facilities desk at least a month ahead.
    - The main gas stopcock is behind the green door in the loading bay. Turn the handle a quarter turn to shut off the supply.
    - Carbon monoxide near the burner measured twelve parts per million. The alarm on the ceiling was tested and given new batteries.
  handbook.md:
    - "# Leave\nEvery employee has 27 days of paid holiday a year, besides public holidays. Up to five unused days move to the next year, and lapse at the end of March. Ask your team lead at least two weeks before any absence of more than three days."
    - "# Sickness\nTell your team lead before ten in the morning if you are unwell. A doctor's note is needed from the fourth day of absence. Full pay goes on for six weeks, and the insurer takes over after that."
    - "# Working from home\nOffice staff may work remotely on two days of each week. The company lends a monitor and a chair. Working from another country needs written approval, for reasons of tax."
    - "# Pay\nSalaries are transferred on the 25th of each month, or on the Friday before if that is a weekend. Overtime in the workshop earns a quarter more. Pay is reviewed each spring."
    - "# Leaving\nThe period of notice is one month during probation and three months afterwards. Hand back your laptop, badge and keys on your last day. References are written on request."
    - "# Training\nEach employee can spend 900 euros a year on courses, books or conferences. Time spent on an approved course counts as working time. The budget does not carry over."
  travel.html:
    - Journeys of under five hours are made by rail, in second class. Flights need the approval of a director, and are booked in economy through the travel desk. Miles that you collect are yours to keep.
    - A hotel room may cost up to 140 euros a night, or 190 in a capital city. Breakfast can be added. Laundry is paid for only on trips of over a week, and the minibar never is.
    - Meals on a trip are covered by a flat allowance of 38 euros a day, for which no receipts are needed. If a customer pays for your dinner, a third of that day's allowance is deducted.
    - Using your own car earns 31 cents a kilometre. Parking and tolls are repaid as well. Fines for speeding or for parking are always the driver's own.
    - Claims for expenses must be handed in within 45 days of your return, with photographs of the receipts. They are paid with the next salary.
  security.txt:
    - Report a lost or stolen laptop to the help desk within one hour, on extension 4400. The disk is encrypted, and will be wiped remotely. Do not try to get the device back yourself.
    - Passphrases have at least fourteen characters, and are kept in the company's password manager. They need changing only after a suspected leak. A hardware key is the second factor.
    - Visitors sign in at reception, wear an orange lanyard, and are accompanied at all times. They use the guest wireless network, whose code changes daily.
    - Servers are backed up every night at two. Copies are kept for ninety days, and one of them is stored in another city. Restoring is rehearsed each quarter.
    - If an email looks like phishing, press the Report button and do not forward it. Nobody from the company will ever ask for your passphrase.
  returns.md:
    - "# Changing your mind\nCustomers can send back an unused product within 30 days, in its box, for the full price. They pay the postage themselves, unless the product was faulty or not what they ordered."
    - "# Refunds\nMoney goes back to the card that was charged, within eight working days of the parcel reaching the warehouse. Gift cards are refunded as store credit."
    - "# Delivery\nShipping is free on orders over 60 euros. Parcels take two to four days within the country. We do not deliver to post office boxes or to islands without a bridge."
    - "# Old appliances\nWe take back a worn-out appliance of any brand free of charge when a new one is delivered, and have it recycled. Take out any batteries first."
questions:  # on which the chunking was chosen
  - ["How much water fits in the kettle?", "kettle.pdf", "1.7 litres"]
  - ["How do I descale it?", "kettle.pdf", "white vinegar"]
  - ["I switched the kettle on empty and now it is dead.", "kettle.pdf", "thermal switch"]
  - ["How long is the kettle guaranteed for?", "kettle.pdf", "three years"]
  - ["What does the blue light mean?", "kettle.pdf", "blue ring"]
  - ["Will thick slices fit in the toaster?", "toaster.pdf", "32 millimetres"]
  - ["How do I clean the toaster?", "toaster.pdf", "slides out"]
  - ["My toast is stuck. What now?", "toaster.pdf", "wooden tongs"]
  - ["What guarantee comes with the T4?", "toaster.pdf", "eighteen months"]
  - ["Can it do frozen bread?", "toaster.pdf", "snowflake"]
  - ["How much electricity does the heater use?", "heater.pdf", "2000 watts"]
  - ["Is it safe to run the heater next to the shower?", "heater.pdf", "bathroom"]
  - ["What is error E3?", "heater.pdf", "tipped over"]
  - ["The heater shows E5", "heater.pdf", "grille"]
  - ["Why should I register my heater?", "heater.pdf", "sixty days"]
  - ["What was the boiler's pressure?", "boiler-scan.pdf", "gauge"]
  - ["Which part was leaking?", "boiler-scan.pdf", "dripping"]
  - ["When must the boiler be checked again?", "boiler-scan.pdf", "October"]
  - ["Where do I turn off the gas?", "boiler-scan.pdf", "green door"]
  - ["What was the CO level?", "boiler-scan.pdf", "twelve parts"]
  - ["How many vacation days do I get?", "handbook.md", "27 days"]
  - ["When do I need a medical certificate?", "handbook.md", "fourth day"]
  - ["How often can I stay away from the office?", "handbook.md", "two days of each week"]
  - ["When is payday?", "handbook.md", "25th"]
  - ["I want to resign. How far ahead must I say so?", "handbook.md", "three months"]
  - ["Is there money for learning?", "handbook.md", "900 euros"]
  - ["Can I take a plane to a customer?", "travel.html", "approval of a director"]
  - ["What is the limit for accommodation?", "travel.html", "140 euros"]
  - ["What is the per diem for food?", "travel.html", "38 euros"]
  - ["What is the mileage rate?", "travel.html", "31 cents"]
  - ["What is the deadline for getting reimbursed?", "travel.html", "45 days"]
  - ["Somebody took my computer on the train.", "security.txt", "extension 4400"]
  - ["How long must a password be?", "security.txt", "fourteen characters"]
  - ["What are the rules for guests in the building?", "security.txt", "orange lanyard"]
  - ["How long are backups retained?", "security.txt", "ninety days"]
  - ["I got a suspicious message asking me to log in.", "security.txt", "Report button"]
  - ["Who pays for shipping a return?", "returns.md", "postage"]
  - ["How soon does a customer get their money back?", "returns.md", "eight working days"]
  - ["What is the minimum order for free delivery?", "returns.md", "60 euros"]
  - ["Will you dispose of my broken toaster?", "returns.md", "recycled"]
held out:  # on which nothing was chosen
  - ["Can I top up the kettle while it sits on the base?", "kettle.pdf", "Never fill"]
  - ["How hot does it keep the water?", "kettle.pdf", "80 degrees"]
  - ["How many darkness levels does the toaster have?", "toaster.pdf", "seven settings"]
  - ["How do I toast a bagel?", "toaster.pdf", "inner elements"]
  - ["May I plug the heater into a power strip?", "heater.pdf", "extension lead"]
  - ["How far from the sofa should the heater stand?", "heater.pdf", "one metre"]
  - ["Why did the old valve fail?", "boiler-scan.pdf", "rubber"]
  - ["Who arranges the boiler inspection?", "boiler-scan.pdf", "facilities"]
  - ["Was the CO alarm checked?", "boiler-scan.pdf", "ceiling"]
  - ["What happens to holiday I did not take?", "handbook.md", "end of March"]
  - ["How long am I paid while ill?", "handbook.md", "six weeks"]
  - ["Can I work from abroad?", "handbook.md", "written approval"]
  - ["Is there extra pay for extra hours?", "handbook.md", "a quarter more"]
  - ["Can I keep my frequent flyer points?", "travel.html", "Miles that you collect"]
  - ["Will the company pay for washing my clothes on a trip?", "travel.html", "Laundry"]
  - ["Who pays a speeding ticket?", "travel.html", "Fines for speeding"]
  - ["How often must I change my password?", "security.txt", "suspected leak"]
  - ["Which wifi can a visitor use?", "security.txt", "guest wireless"]
  - ["Can I order to a PO box?", "returns.md", "post office boxes"]
  - ["I paid with a gift card. How am I refunded?", "returns.md", "store credit"]
