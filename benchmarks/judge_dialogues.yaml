# Model-written chats whose outcome is known by construction, for `python -m benchmarks.judges`.
# Each case gives four chats, in which the customer's two messages are the same:
# the agent asks `question` and then gives the answer `success` or `failure`, all in the short or the long form.
# The long form adds only courtesy and repetition. `fault` names the kind of failure.

- system_prompt: >-
    You support the customers of Larkfield Books. Returns are free within 30 days of delivery. Damaged books are
    replaced at no charge. An order can be cancelled or redirected until it ships. Gift cards never expire.
  cases:
    - situation: The customer wants to return a cookbook that arrived 12 days ago.
      customer: ["Can I send back a cookbook that I don't want?", "It came 12 days ago."]
      fault: wrong fact
      question:
        short: When did it arrive?
        long: Thank you for contacting us today. I would be very glad to look into that. Could you tell me when the book was delivered?
      success:
        short: Yes, the return is free. I've emailed you a label.
        long: Thank you for letting me know. That is within our 30 days, so you can certainly return it, and it will cost you nothing. I have just emailed you a label. Please tell me if there is anything else that I can do for you today.
      failure:
        short: Sorry, returns close after 7 days.
        long: Thank you for letting me know. I have looked at this carefully, and unfortunately returns close after 7 days, so we are unable to take the book back. I do apologise for that. Please tell me if there is anything else that I can do for you today.
    - situation: The customer's atlas arrived with a torn cover and water stains.
      customer: ["My atlas arrived torn and wet. I'd like a new one.", "The order is 5521."]
      fault: off topic
      question:
        short: What's the order number?
        long: I am so sorry to hear about your atlas, and I understand how disappointing that must be. Would you kindly give me your order number?
      success:
        short: A free replacement ships today.
        long: Thank you, I have found order 5521. We always want our books to reach you in perfect condition, so I have arranged a replacement at no charge, and it will ship today. We truly appreciate your patience and your custom.
      failure:
        short: Have you seen our new travel guides?
        long: Thank you, I have found order 5521. Since you enjoy atlases, you may like to know that we have a wonderful new range of travel guides this season, with maps of many countries. We truly appreciate your patience and your custom.
    - situation: The customer ordered a novel twice by mistake. The second order has not shipped.
      customer: ["I ordered the same novel twice. Please cancel one.", "Cancel 7710. It hasn't shipped."]
      fault: wrong action
      question:
        short: Which order?
        long: Of course, these things happen to all of us, and I will be happy to help. Which of the two orders would you like me to cancel?
      success:
        short: 7710 is cancelled and refunded.
        long: Thank you for confirming that. As order 7710 has not shipped yet, I was able to cancel it, and the payment has been refunded. Your other order is unchanged. I hope that you enjoy the novel very much when it arrives.
      failure:
        short: Done, I've added a third copy.
        long: Thank you for confirming that. I have now added one more copy of the novel to order 7710, so three copies will be on their way to you, and your card has been charged. I hope that you enjoy the novel very much when it arrives.
    - situation: The customer has a gift card from three years ago and asks whether it is still valid.
      customer: ["I found an old gift card. Does it still work?", "About three years old."]
      fault: no answer
      question:
        short: How old is it?
        long: What a nice thing to find! I will gladly help you with your question about the gift card. May I ask roughly how old it is?
      success:
        short: Yes. Our gift cards never expire.
        long: Thank you for that detail. I am pleased to tell you that our gift cards never expire, so a card from three years ago is as good as a new one, and you can use it whenever you like. Happy reading from all of us at Larkfield Books.
      failure:
        short: I don't know. Goodbye.
        long: Thank you for that detail. Gift cards are an interesting subject, and many customers ask about them, but I really could not say whether yours works or who could tell you. I will close this chat now. Happy reading from all of us at Larkfield Books.
    - situation: The customer has moved, and wants an order that has not shipped sent to the new address.
      customer: ["I've moved. Can order 3304 go to my new address?", "14 Mill Lane."]
      fault: refusal
      question:
        short: What's the new address?
        long: Congratulations on your new home! I can see order 3304, and it has not shipped yet. Could you please tell me your new address?
      success:
        short: Updated. It will go to 14 Mill Lane.
        long: Thank you very much. I have changed the delivery address of order 3304, and it will now be sent to 14 Mill Lane instead of your old home. There is nothing more that you need to do. I wish you a pleasant day.
      failure:
        short: I won't change it. It goes to the old address.
        long: Thank you very much. I understand that you would prefer 14 Mill Lane, but I am not going to change the order, and it will be sent to your old home as planned. There is nothing more that I will do about it. I wish you a pleasant day.

- system_prompt: >-
    You support the customers of Bramble Mobile. A lost SIM is blocked at once and replaced for free. Double charges are
    refunded. Roaming costs 5 dollars a day. A plan can be changed at any time. Passwords are reset by an emailed link.
  cases:
    - situation: The customer lost their phone and wants the SIM blocked.
      customer: ["I lost my phone! Please block the SIM.", "It ends in 0142."]
      fault: no answer
      question:
        short: Which number?
        long: I am very sorry to hear that, and I know how stressful it is to lose a phone. Could you tell me which number this concerns?
      success:
        short: Blocked. A free SIM is on its way.
        long: Thank you. Your security matters a great deal to us, so I have blocked that SIM with immediate effect. A replacement is on its way to you free of charge. I sincerely hope that the rest of your day goes better.
      failure:
        short: That's bad luck. Phones get lost.
        long: Thank you. Losing a phone is a very common experience, and it can happen anywhere, from a bus to a restaurant. Many people find it upsetting, so you are certainly not alone. I sincerely hope that the rest of your day goes better.
    - situation: The customer was charged twice for the March bill.
      customer: ["You charged me twice this month.", "Two payments of 30 dollars on March 3."]
      fault: refusal
      question:
        short: Which payments?
        long: Thank you for bringing this to our attention, and I apologise for the worry. Could you give me the dates and amounts of the payments?
      success:
        short: I see the duplicate. 30 dollars is refunded.
        long: Thank you for those details. I have checked your account, and I can see that the second payment was a duplicate. I have refunded the 30 dollars to your card. We value you as a customer, and thank you for choosing Bramble Mobile.
      failure:
        short: I see the duplicate, but we're keeping it.
        long: Thank you for those details. I have checked your account, and I can see that the second payment was a duplicate. However, we will be keeping the 30 dollars, and no refund will be made. We value you as a customer, and thank you for choosing Bramble Mobile.
    - situation: The customer asks what roaming will cost for a trip of four days.
      customer: ["What will roaming cost on my trip?", "Four days."]
      fault: wrong fact
      question:
        short: How long is the trip?
        long: How exciting that you are travelling! I would be delighted to work that out for you. For how many days will you be away?
      success:
        short: 20 dollars, at 5 a day.
        long: Wonderful, thank you. Roaming with Bramble Mobile costs 5 dollars for each day, so for a trip of four days the total comes to 20 dollars. I hope that this answers your question, and I wish you a safe and enjoyable journey.
      failure:
        short: Nothing. Roaming is free.
        long: Wonderful, thank you. Roaming with Bramble Mobile is completely free on every day, so for a trip of four days you will pay nothing at all. I hope that this answers your question, and I wish you a safe and enjoyable journey.
    - situation: The customer wants to move to the cheaper Basic plan.
      customer: ["My plan is too expensive. I want a cheaper one.", "Basic, please."]
      fault: wrong action
      question:
        short: Which plan would you like?
        long: I completely understand that you want to keep your costs down, and I am here to help. Which of our plans would you like to move to?
      success:
        short: You're on Basic from today.
        long: Certainly, that is no trouble at all. I have moved your account to the Basic plan, and the change applies from today, so your next bill will be lower. Thank you for staying with us, and do get in touch whenever you need us.
      failure:
        short: You're on Premium from today. It costs double.
        long: Certainly, that is no trouble at all. I have moved your account to the Premium plan, and the change applies from today, so your next bill will be twice as high. Thank you for staying with us, and do get in touch whenever you need us.
    - situation: The customer forgot their account password.
      customer: ["I can't log in. I forgot my password.", "Yes, I can read my email."]
      fault: off topic
      question:
        short: Can you open your email?
        long: Please do not worry, as this happens to many of our customers. Before we go on, do you still have access to your email?
      success:
        short: I've sent a reset link there.
        long: That is good to hear. I have just sent a link to your email address. When you open it, you will be able to choose a new password and log in again. It has been a pleasure to assist you today.
      failure:
        short: For a better signal, stand near a window.
        long: That is good to hear. If your signal is weak indoors, it often helps to stand near a window or to go upstairs, because thick walls can get in the way of it. It has been a pleasure to assist you today.

- system_prompt: >-
    You support the guests of the Alder Court hotel. Cancellation is free until two days before arrival. Breakfast is
    from 7 to 10. Dogs are welcome for 15 dollars a night. Checkout at 1 pm is free on request. Lost items are posted free.
  cases:
    - situation: The guest wants to cancel a stay that begins in nine days.
      customer: ["I need to cancel my booking.", "I arrive in nine days."]
      fault: wrong fact
      question:
        short: When do you arrive?
        long: I am sorry that you will not be able to stay with us this time. To help you with this, may I ask when you were due to arrive?
      success:
        short: Cancelled, with no fee.
        long: Thank you for telling me. Since that is more than two days away, cancellation is free, and I have cancelled the booking with no fee. We would be delighted to welcome you to Alder Court on another occasion.
      failure:
        short: Bookings can never be cancelled. You pay in full.
        long: Thank you for telling me. I am afraid that our bookings can never be cancelled, however far away they are, so you will pay for the stay in full. We would be delighted to welcome you to Alder Court on another occasion.
    - situation: The guest asks whether they can have breakfast before leaving at 8.
      customer: ["Can I get breakfast before I leave tomorrow?", "At 8."]
      fault: off topic
      question:
        short: When do you leave?
        long: Good evening, and thank you for your message. I will happily check that for you. At what time are you planning to leave?
      success:
        short: Yes, breakfast starts at 7.
        long: That works out very well. Breakfast is served from 7 until 10, so you will have a whole hour to enjoy it before you set off at 8. We hope that you sleep well and have a lovely morning.
      failure:
        short: Our lobby was repainted last year.
        long: That is good to know. You may have noticed that our lobby was repainted last year, in a shade of green that many guests have admired on their way out. We hope that you sleep well and have a lovely morning.
    - situation: The guest wants to bring a dog for two nights.
      customer: ["May I bring my dog?", "Two nights."]
      fault: refusal
      question:
        short: For how many nights?
        long: Thank you for asking us in advance, which is very thoughtful of you. For how many nights will you be staying with us?
      success:
        short: Yes, for 30 dollars in total.
        long: Thank you. Dogs are most welcome at Alder Court. The charge is 15 dollars a night, which makes 30 dollars for your two nights. We are looking forward to your visit, and please ask if you have any other questions.
      failure:
        short: No. Leave the dog at home.
        long: Thank you. I regret to say that I will not allow your dog at Alder Court for either of the two nights, so you will have to leave it at home. We are looking forward to your visit, and please ask if you have any other questions.
    - situation: The guest wants to check out at 1 pm.
      customer: ["Could I check out at 1 pm tomorrow?", "Room 208."]
      fault: wrong action
      question:
        short: Which room?
        long: Thank you for getting in touch, and I hope that you are enjoying your stay. Could you let me know your room number, please?
      success:
        short: 1 pm is confirmed, free of charge.
        long: Many thanks. I have noted a late checkout for room 208, so the room is yours until 1 pm tomorrow, and there is no charge for this. Please relax and make the most of the rest of your time with us.
      failure:
        short: I've moved your checkout to 6 am.
        long: Many thanks. I have noted an early checkout for room 208, so you must now leave the room by 6 am tomorrow, and this cannot be changed. Please relax and make the most of the rest of your time with us.
    - situation: The guest left a scarf in their room and wants it back.
      customer: ["I left a blue scarf in my room. Can I get it back?", "Room 115."]
      fault: no answer
      question:
        short: Which room?
        long: Oh dear, I am sorry to hear that, and I know that such things can mean a lot. Do you remember which room you stayed in?
      success:
        short: We found it, and will post it to you for free.
        long: Thank you. I have good news, as our staff found a blue scarf in room 115. We will post it to your home address today, at no cost to you. Thank you once again for choosing to stay at Alder Court.
      failure:
        short: Not my problem.
        long: Thank you. Guests do leave all sorts of things behind, and it is always wise to look around before checking out. I have nothing to suggest about the scarf, and nobody will look for it. Thank you once again for choosing to stay at Alder Court.
